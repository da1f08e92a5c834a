# ResNet-18, for the checkpoint timm/resnet18.a1_in1k. x holds normalised RGB images.
# The line l2_0a is the first convolution of the checkpoint's layer2.0, and l2_0s is that block's shortcut.
name: resnet18
dtype: f16
dims:
  batch: [1, 8, 32]
inputs:
  x: {shape: [batch, 3, 224, 224], layout: nchw}
weights:
  stem_w: {shape: [64, 3, 7, 7], from: conv1.weight}
  stem_mean: {shape: [64], dtype: f32, from: bn1.running_mean}
  stem_var: {shape: [64], dtype: f32, from: bn1.running_var}
  stem_gamma: {shape: [64], dtype: f32, from: bn1.weight}
  stem_beta: {shape: [64], dtype: f32, from: bn1.bias}

  l1_0a_w: {shape: [64, 64, 3, 3], from: layer1.0.conv1.weight}
  l1_0a_mean: {shape: [64], dtype: f32, from: layer1.0.bn1.running_mean}
  l1_0a_var: {shape: [64], dtype: f32, from: layer1.0.bn1.running_var}
  l1_0a_gamma: {shape: [64], dtype: f32, from: layer1.0.bn1.weight}
  l1_0a_beta: {shape: [64], dtype: f32, from: layer1.0.bn1.bias}
  l1_0b_w: {shape: [64, 64, 3, 3], from: layer1.0.conv2.weight}
  l1_0b_mean: {shape: [64], dtype: f32, from: layer1.0.bn2.running_mean}
  l1_0b_var: {shape: [64], dtype: f32, from: layer1.0.bn2.running_var}
  l1_0b_gamma: {shape: [64], dtype: f32, from: layer1.0.bn2.weight}
  l1_0b_beta: {shape: [64], dtype: f32, from: layer1.0.bn2.bias}
  l1_1a_w: {shape: [64, 64, 3, 3], from: layer1.1.conv1.weight}
  l1_1a_mean: {shape: [64], dtype: f32, from: layer1.1.bn1.running_mean}
  l1_1a_var: {shape: [64], dtype: f32, from: layer1.1.bn1.running_var}
  l1_1a_gamma: {shape: [64], dtype: f32, from: layer1.1.bn1.weight}
  l1_1a_beta: {shape: [64], dtype: f32, from: layer1.1.bn1.bias}
  l1_1b_w: {shape: [64, 64, 3, 3], from: layer1.1.conv2.weight}
  l1_1b_mean: {shape: [64], dtype: f32, from: layer1.1.bn2.running_mean}
  l1_1b_var: {shape: [64], dtype: f32, from: layer1.1.bn2.running_var}
  l1_1b_gamma: {shape: [64], dtype: f32, from: layer1.1.bn2.weight}
  l1_1b_beta: {shape: [64], dtype: f32, from: layer1.1.bn2.bias}

  l2_0s_w: {shape: [128, 64, 1, 1], from: layer2.0.downsample.0.weight}
  l2_0s_mean: {shape: [128], dtype: f32, from: layer2.0.downsample.1.running_mean}
  l2_0s_var: {shape: [128], dtype: f32, from: layer2.0.downsample.1.running_var}
  l2_0s_gamma: {shape: [128], dtype: f32, from: layer2.0.downsample.1.weight}
  l2_0s_beta: {shape: [128], dtype: f32, from: layer2.0.downsample.1.bias}
  l2_0a_w: {shape: [128, 64, 3, 3], from: layer2.0.conv1.weight}
  l2_0a_mean: {shape: [128], dtype: f32, from: layer2.0.bn1.running_mean}
  l2_0a_var: {shape: [128], dtype: f32, from: layer2.0.bn1.running_var}
  l2_0a_gamma: {shape: [128], dtype: f32, from: layer2.0.bn1.weight}
  l2_0a_beta: {shape: [128], dtype: f32, from: layer2.0.bn1.bias}
  l2_0b_w: {shape: [128, 128, 3, 3], from: layer2.0.conv2.weight}
  l2_0b_mean: {shape: [128], dtype: f32, from: layer2.0.bn2.running_mean}
  l2_0b_var: {shape: [128], dtype: f32, from: layer2.0.bn2.running_var}
  l2_0b_gamma: {shape: [128], dtype: f32, from: layer2.0.bn2.weight}
  l2_0b_beta: {shape: [128], dtype: f32, from: layer2.0.bn2.bias}
  l2_1a_w: {shape: [128, 128, 3, 3], from: layer2.1.conv1.weight}
  l2_1a_mean: {shape: [128], dtype: f32, from: layer2.1.bn1.running_mean}
  l2_1a_var: {shape: [128], dtype: f32, from: layer2.1.bn1.running_var}
  l2_1a_gamma: {shape: [128], dtype: f32, from: layer2.1.bn1.weight}
  l2_1a_beta: {shape: [128], dtype: f32, from: layer2.1.bn1.bias}
  l2_1b_w: {shape: [128, 128, 3, 3], from: layer2.1.conv2.weight}
  l2_1b_mean: {shape: [128], dtype: f32, from: layer2.1.bn2.running_mean}
  l2_1b_var: {shape: [128], dtype: f32, from: layer2.1.bn2.running_var}
  l2_1b_gamma: {shape: [128], dtype: f32, from: layer2.1.bn2.weight}
  l2_1b_beta: {shape: [128], dtype: f32, from: layer2.1.bn2.bias}

  l3_0s_w: {shape: [256, 128, 1, 1], from: layer3.0.downsample.0.weight}
  l3_0s_mean: {shape: [256], dtype: f32, from: layer3.0.downsample.1.running_mean}
  l3_0s_var: {shape: [256], dtype: f32, from: layer3.0.downsample.1.running_var}
  l3_0s_gamma: {shape: [256], dtype: f32, from: layer3.0.downsample.1.weight}
  l3_0s_beta: {shape: [256], dtype: f32, from: layer3.0.downsample.1.bias}
  l3_0a_w: {shape: [256, 128, 3, 3], from: layer3.0.conv1.weight}
  l3_0a_mean: {shape: [256], dtype: f32, from: layer3.0.bn1.running_mean}
  l3_0a_var: {shape: [256], dtype: f32, from: layer3.0.bn1.running_var}
  l3_0a_gamma: {shape: [256], dtype: f32, from: layer3.0.bn1.weight}
  l3_0a_beta: {shape: [256], dtype: f32, from: layer3.0.bn1.bias}
  l3_0b_w: {shape: [256, 256, 3, 3], from: layer3.0.conv2.weight}
  l3_0b_mean: {shape: [256], dtype: f32, from: layer3.0.bn2.running_mean}
  l3_0b_var: {shape: [256], dtype: f32, from: layer3.0.bn2.running_var}
  l3_0b_gamma: {shape: [256], dtype: f32, from: layer3.0.bn2.weight}
  l3_0b_beta: {shape: [256], dtype: f32, from: layer3.0.bn2.bias}
  l3_1a_w: {shape: [256, 256, 3, 3], from: layer3.1.conv1.weight}
  l3_1a_mean: {shape: [256], dtype: f32, from: layer3.1.bn1.running_mean}
  l3_1a_var: {shape: [256], dtype: f32, from: layer3.1.bn1.running_var}
  l3_1a_gamma: {shape: [256], dtype: f32, from: layer3.1.bn1.weight}
  l3_1a_beta: {shape: [256], dtype: f32, from: layer3.1.bn1.bias}
  l3_1b_w: {shape: [256, 256, 3, 3], from: layer3.1.conv2.weight}
  l3_1b_mean: {shape: [256], dtype: f32, from: layer3.1.bn2.running_mean}
  l3_1b_var: {shape: [256], dtype: f32, from: layer3.1.bn2.running_var}
  l3_1b_gamma: {shape: [256], dtype: f32, from: layer3.1.bn2.weight}
  l3_1b_beta: {shape: [256], dtype: f32, from: layer3.1.bn2.bias}

  l4_0s_w: {shape: [512, 256, 1, 1], from: layer4.0.downsample.0.weight}
  l4_0s_mean: {shape: [512], dtype: f32, from: layer4.0.downsample.1.running_mean}
  l4_0s_var: {shape: [512], dtype: f32, from: layer4.0.downsample.1.running_var}
  l4_0s_gamma: {shape: [512], dtype: f32, from: layer4.0.downsample.1.weight}
  l4_0s_beta: {shape: [512], dtype: f32, from: layer4.0.downsample.1.bias}
  l4_0a_w: {shape: [512, 256, 3, 3], from: layer4.0.conv1.weight}
  l4_0a_mean: {shape: [512], dtype: f32, from: layer4.0.bn1.running_mean}
  l4_0a_var: {shape: [512], dtype: f32, from: layer4.0.bn1.running_var}
  l4_0a_gamma: {shape: [512], dtype: f32, from: layer4.0.bn1.weight}
  l4_0a_beta: {shape: [512], dtype: f32, from: layer4.0.bn1.bias}
  l4_0b_w: {shape: [512, 512, 3, 3], from: layer4.0.conv2.weight}
  l4_0b_mean: {shape: [512], dtype: f32, from: layer4.0.bn2.running_mean}
  l4_0b_var: {shape: [512], dtype: f32, from: layer4.0.bn2.running_var}
  l4_0b_gamma: {shape: [512], dtype: f32, from: layer4.0.bn2.weight}
  l4_0b_beta: {shape: [512], dtype: f32, from: layer4.0.bn2.bias}
  l4_1a_w: {shape: [512, 512, 3, 3], from: layer4.1.conv1.weight}
  l4_1a_mean: {shape: [512], dtype: f32, from: layer4.1.bn1.running_mean}
  l4_1a_var: {shape: [512], dtype: f32, from: layer4.1.bn1.running_var}
  l4_1a_gamma: {shape: [512], dtype: f32, from: layer4.1.bn1.weight}
  l4_1a_beta: {shape: [512], dtype: f32, from: layer4.1.bn1.bias}
  l4_1b_w: {shape: [512, 512, 3, 3], from: layer4.1.conv2.weight}
  l4_1b_mean: {shape: [512], dtype: f32, from: layer4.1.bn2.running_mean}
  l4_1b_var: {shape: [512], dtype: f32, from: layer4.1.bn2.running_var}
  l4_1b_gamma: {shape: [512], dtype: f32, from: layer4.1.bn2.weight}
  l4_1b_beta: {shape: [512], dtype: f32, from: layer4.1.bn2.bias}

  fc_w: {shape: [1000, 512], from: fc.weight}
  fc_b: {shape: [1000], dtype: f32, from: fc.bias}
ops:
  stem: relu(batch_norm(conv2d(x, stem_w, stride=2, padding=3), stem_mean, stem_var, stem_gamma, stem_beta))
  pool: max_pool2d(stem, 3, stride=2, padding=1)

  l1_0a: relu(batch_norm(conv2d(pool, l1_0a_w, padding=1), l1_0a_mean, l1_0a_var, l1_0a_gamma, l1_0a_beta))
  l1_0b: relu(batch_norm(conv2d(l1_0a, l1_0b_w, padding=1), l1_0b_mean, l1_0b_var, l1_0b_gamma, l1_0b_beta) + pool)
  l1_1a: relu(batch_norm(conv2d(l1_0b, l1_1a_w, padding=1), l1_1a_mean, l1_1a_var, l1_1a_gamma, l1_1a_beta))
  l1_1b: relu(batch_norm(conv2d(l1_1a, l1_1b_w, padding=1), l1_1b_mean, l1_1b_var, l1_1b_gamma, l1_1b_beta) + l1_0b)

  l2_0s: batch_norm(conv2d(l1_1b, l2_0s_w, stride=2), l2_0s_mean, l2_0s_var, l2_0s_gamma, l2_0s_beta)
  l2_0a: relu(batch_norm(conv2d(l1_1b, l2_0a_w, stride=2, padding=1), l2_0a_mean, l2_0a_var, l2_0a_gamma, l2_0a_beta))
  l2_0b: relu(batch_norm(conv2d(l2_0a, l2_0b_w, padding=1), l2_0b_mean, l2_0b_var, l2_0b_gamma, l2_0b_beta) + l2_0s)
  l2_1a: relu(batch_norm(conv2d(l2_0b, l2_1a_w, padding=1), l2_1a_mean, l2_1a_var, l2_1a_gamma, l2_1a_beta))
  l2_1b: relu(batch_norm(conv2d(l2_1a, l2_1b_w, padding=1), l2_1b_mean, l2_1b_var, l2_1b_gamma, l2_1b_beta) + l2_0b)

  l3_0s: batch_norm(conv2d(l2_1b, l3_0s_w, stride=2), l3_0s_mean, l3_0s_var, l3_0s_gamma, l3_0s_beta)
  l3_0a: relu(batch_norm(conv2d(l2_1b, l3_0a_w, stride=2, padding=1), l3_0a_mean, l3_0a_var, l3_0a_gamma, l3_0a_beta))
  l3_0b: relu(batch_norm(conv2d(l3_0a, l3_0b_w, padding=1), l3_0b_mean, l3_0b_var, l3_0b_gamma, l3_0b_beta) + l3_0s)
  l3_1a: relu(batch_norm(conv2d(l3_0b, l3_1a_w, padding=1), l3_1a_mean, l3_1a_var, l3_1a_gamma, l3_1a_beta))
  l3_1b: relu(batch_norm(conv2d(l3_1a, l3_1b_w, padding=1), l3_1b_mean, l3_1b_var, l3_1b_gamma, l3_1b_beta) + l3_0b)

  l4_0s: batch_norm(conv2d(l3_1b, l4_0s_w, stride=2), l4_0s_mean, l4_0s_var, l4_0s_gamma, l4_0s_beta)
  l4_0a: relu(batch_norm(conv2d(l3_1b, l4_0a_w, stride=2, padding=1), l4_0a_mean, l4_0a_var, l4_0a_gamma, l4_0a_beta))
  l4_0b: relu(batch_norm(conv2d(l4_0a, l4_0b_w, padding=1), l4_0b_mean, l4_0b_var, l4_0b_gamma, l4_0b_beta) + l4_0s)
  l4_1a: relu(batch_norm(conv2d(l4_0b, l4_1a_w, padding=1), l4_1a_mean, l4_1a_var, l4_1a_gamma, l4_1a_beta))
  l4_1b: relu(batch_norm(conv2d(l4_1a, l4_1b_w, padding=1), l4_1b_mean, l4_1b_var, l4_1b_gamma, l4_1b_beta) + l4_0b)

  features: mean(l4_1b, axis=[1, 2])
  logits: cast(linear(features, fc_w) + fc_b, f32)
outputs: [logits]
