# ResNet-50, for the checkpoint timm/resnet50.a1_in1k. x holds normalised RGB images.
# The line l2_0a is the first convolution of the checkpoint's layer2.0, and l2_0s is that block's shortcut.
name: resnet50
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

  l1_0s_w: {shape: [256, 64, 1, 1], from: layer1.0.downsample.0.weight}
  l1_0s_mean: {shape: [256], dtype: f32, from: layer1.0.downsample.1.running_mean}
  l1_0s_var: {shape: [256], dtype: f32, from: layer1.0.downsample.1.running_var}
  l1_0s_gamma: {shape: [256], dtype: f32, from: layer1.0.downsample.1.weight}
  l1_0s_beta: {shape: [256], dtype: f32, from: layer1.0.downsample.1.bias}
  l1_0a_w: {shape: [64, 64, 1, 1], from: layer1.0.conv1.weight}
  l1_0a_mean: {shape: [64], dtype: f32, from: layer1.0.bn1.running_mean}
  l1_0a_var: {shape: [64], dtype: f32, from: layer1.0.bn1.running_var}
  l1_0a_gamma: {shape: [64], dtype: f32, from: layer1.0.bn1.weight}
  l1_0a_beta: {shape: [64], dtype: f32, from: layer1.0.bn1.bias}
  l1_0b_w: {shape: [64, 64, 3, 3], from: layer1.0.conv2.weight}
  l1_0b_mean: {shape: [64], dtype: f32, from: layer1.0.bn2.running_mean}
  l1_0b_var: {shape: [64], dtype: f32, from: layer1.0.bn2.running_var}
  l1_0b_gamma: {shape: [64], dtype: f32, from: layer1.0.bn2.weight}
  l1_0b_beta: {shape: [64], dtype: f32, from: layer1.0.bn2.bias}
  l1_0c_w: {shape: [256, 64, 1, 1], from: layer1.0.conv3.weight}
  l1_0c_mean: {shape: [256], dtype: f32, from: layer1.0.bn3.running_mean}
  l1_0c_var: {shape: [256], dtype: f32, from: layer1.0.bn3.running_var}
  l1_0c_gamma: {shape: [256], dtype: f32, from: layer1.0.bn3.weight}
  l1_0c_beta: {shape: [256], dtype: f32, from: layer1.0.bn3.bias}
  l1_1a_w: {shape: [64, 256, 1, 1], from: layer1.1.conv1.weight}
  l1_1a_mean: {shape: [64], dtype: f32, from: layer1.1.bn1.running_mean}
  l1_1a_var: {shape: [64], dtype: f32, from: layer1.1.bn1.running_var}
  l1_1a_gamma: {shape: [64], dtype: f32, from: layer1.1.bn1.weight}
  l1_1a_beta: {shape: [64], dtype: f32, from: layer1.1.bn1.bias}
  l1_1b_w: {shape: [64, 64, 3, 3], from: layer1.1.conv2.weight}
  l1_1b_mean: {shape: [64], dtype: f32, from: layer1.1.bn2.running_mean}
  l1_1b_var: {shape: [64], dtype: f32, from: layer1.1.bn2.running_var}
  l1_1b_gamma: {shape: [64], dtype: f32, from: layer1.1.bn2.weight}
  l1_1b_beta: {shape: [64], dtype: f32, from: layer1.1.bn2.bias}
  l1_1c_w: {shape: [256, 64, 1, 1], from: layer1.1.conv3.weight}
  l1_1c_mean: {shape: [256], dtype: f32, from: layer1.1.bn3.running_mean}
  l1_1c_var: {shape: [256], dtype: f32, from: layer1.1.bn3.running_var}
  l1_1c_gamma: {shape: [256], dtype: f32, from: layer1.1.bn3.weight}
  l1_1c_beta: {shape: [256], dtype: f32, from: layer1.1.bn3.bias}
  l1_2a_w: {shape: [64, 256, 1, 1], from: layer1.2.conv1.weight}
  l1_2a_mean: {shape: [64], dtype: f32, from: layer1.2.bn1.running_mean}
  l1_2a_var: {shape: [64], dtype: f32, from: layer1.2.bn1.running_var}
  l1_2a_gamma: {shape: [64], dtype: f32, from: layer1.2.bn1.weight}
  l1_2a_beta: {shape: [64], dtype: f32, from: layer1.2.bn1.bias}
  l1_2b_w: {shape: [64, 64, 3, 3], from: layer1.2.conv2.weight}
  l1_2b_mean: {shape: [64], dtype: f32, from: layer1.2.bn2.running_mean}
  l1_2b_var: {shape: [64], dtype: f32, from: layer1.2.bn2.running_var}
  l1_2b_gamma: {shape: [64], dtype: f32, from: layer1.2.bn2.weight}
  l1_2b_beta: {shape: [64], dtype: f32, from: layer1.2.bn2.bias}
  l1_2c_w: {shape: [256, 64, 1, 1], from: layer1.2.conv3.weight}
  l1_2c_mean: {shape: [256], dtype: f32, from: layer1.2.bn3.running_mean}
  l1_2c_var: {shape: [256], dtype: f32, from: layer1.2.bn3.running_var}
  l1_2c_gamma: {shape: [256], dtype: f32, from: layer1.2.bn3.weight}
  l1_2c_beta: {shape: [256], dtype: f32, from: layer1.2.bn3.bias}

  l2_0s_w: {shape: [512, 256, 1, 1], from: layer2.0.downsample.0.weight}
  l2_0s_mean: {shape: [512], dtype: f32, from: layer2.0.downsample.1.running_mean}
  l2_0s_var: {shape: [512], dtype: f32, from: layer2.0.downsample.1.running_var}
  l2_0s_gamma: {shape: [512], dtype: f32, from: layer2.0.downsample.1.weight}
  l2_0s_beta: {shape: [512], dtype: f32, from: layer2.0.downsample.1.bias}
  l2_0a_w: {shape: [128, 256, 1, 1], from: layer2.0.conv1.weight}
  l2_0a_mean: {shape: [128], dtype: f32, from: layer2.0.bn1.running_mean}
  l2_0a_var: {shape: [128], dtype: f32, from: layer2.0.bn1.running_var}
  l2_0a_gamma: {shape: [128], dtype: f32, from: layer2.0.bn1.weight}
  l2_0a_beta: {shape: [128], dtype: f32, from: layer2.0.bn1.bias}
  l2_0b_w: {shape: [128, 128, 3, 3], from: layer2.0.conv2.weight}
  l2_0b_mean: {shape: [128], dtype: f32, from: layer2.0.bn2.running_mean}
  l2_0b_var: {shape: [128], dtype: f32, from: layer2.0.bn2.running_var}
  l2_0b_gamma: {shape: [128], dtype: f32, from: layer2.0.bn2.weight}
  l2_0b_beta: {shape: [128], dtype: f32, from: layer2.0.bn2.bias}
  l2_0c_w: {shape: [512, 128, 1, 1], from: layer2.0.conv3.weight}
  l2_0c_mean: {shape: [512], dtype: f32, from: layer2.0.bn3.running_mean}
  l2_0c_var: {shape: [512], dtype: f32, from: layer2.0.bn3.running_var}
  l2_0c_gamma: {shape: [512], dtype: f32, from: layer2.0.bn3.weight}
  l2_0c_beta: {shape: [512], dtype: f32, from: layer2.0.bn3.bias}
  l2_1a_w: {shape: [128, 512, 1, 1], from: layer2.1.conv1.weight}
  l2_1a_mean: {shape: [128], dtype: f32, from: layer2.1.bn1.running_mean}
  l2_1a_var: {shape: [128], dtype: f32, from: layer2.1.bn1.running_var}
  l2_1a_gamma: {shape: [128], dtype: f32, from: layer2.1.bn1.weight}
  l2_1a_beta: {shape: [128], dtype: f32, from: layer2.1.bn1.bias}
  l2_1b_w: {shape: [128, 128, 3, 3], from: layer2.1.conv2.weight}
  l2_1b_mean: {shape: [128], dtype: f32, from: layer2.1.bn2.running_mean}
  l2_1b_var: {shape: [128], dtype: f32, from: layer2.1.bn2.running_var}
  l2_1b_gamma: {shape: [128], dtype: f32, from: layer2.1.bn2.weight}
  l2_1b_beta: {shape: [128], dtype: f32, from: layer2.1.bn2.bias}
  l2_1c_w: {shape: [512, 128, 1, 1], from: layer2.1.conv3.weight}
  l2_1c_mean: {shape: [512], dtype: f32, from: layer2.1.bn3.running_mean}
  l2_1c_var: {shape: [512], dtype: f32, from: layer2.1.bn3.running_var}
  l2_1c_gamma: {shape: [512], dtype: f32, from: layer2.1.bn3.weight}
  l2_1c_beta: {shape: [512], dtype: f32, from: layer2.1.bn3.bias}
  l2_2a_w: {shape: [128, 512, 1, 1], from: layer2.2.conv1.weight}
  l2_2a_mean: {shape: [128], dtype: f32, from: layer2.2.bn1.running_mean}
  l2_2a_var: {shape: [128], dtype: f32, from: layer2.2.bn1.running_var}
  l2_2a_gamma: {shape: [128], dtype: f32, from: layer2.2.bn1.weight}
  l2_2a_beta: {shape: [128], dtype: f32, from: layer2.2.bn1.bias}
  l2_2b_w: {shape: [128, 128, 3, 3], from: layer2.2.conv2.weight}
  l2_2b_mean: {shape: [128], dtype: f32, from: layer2.2.bn2.running_mean}
  l2_2b_var: {shape: [128], dtype: f32, from: layer2.2.bn2.running_var}
  l2_2b_gamma: {shape: [128], dtype: f32, from: layer2.2.bn2.weight}
  l2_2b_beta: {shape: [128], dtype: f32, from: layer2.2.bn2.bias}
  l2_2c_w: {shape: [512, 128, 1, 1], from: layer2.2.conv3.weight}
  l2_2c_mean: {shape: [512], dtype: f32, from: layer2.2.bn3.running_mean}
  l2_2c_var: {shape: [512], dtype: f32, from: layer2.2.bn3.running_var}
  l2_2c_gamma: {shape: [512], dtype: f32, from: layer2.2.bn3.weight}
  l2_2c_beta: {shape: [512], dtype: f32, from: layer2.2.bn3.bias}
  l2_3a_w: {shape: [128, 512, 1, 1], from: layer2.3.conv1.weight}
  l2_3a_mean: {shape: [128], dtype: f32, from: layer2.3.bn1.running_mean}
  l2_3a_var: {shape: [128], dtype: f32, from: layer2.3.bn1.running_var}
  l2_3a_gamma: {shape: [128], dtype: f32, from: layer2.3.bn1.weight}
  l2_3a_beta: {shape: [128], dtype: f32, from: layer2.3.bn1.bias}
  l2_3b_w: {shape: [128, 128, 3, 3], from: layer2.3.conv2.weight}
  l2_3b_mean: {shape: [128], dtype: f32, from: layer2.3.bn2.running_mean}
  l2_3b_var: {shape: [128], dtype: f32, from: layer2.3.bn2.running_var}
  l2_3b_gamma: {shape: [128], dtype: f32, from: layer2.3.bn2.weight}
  l2_3b_beta: {shape: [128], dtype: f32, from: layer2.3.bn2.bias}
  l2_3c_w: {shape: [512, 128, 1, 1], from: layer2.3.conv3.weight}
  l2_3c_mean: {shape: [512], dtype: f32, from: layer2.3.bn3.running_mean}
  l2_3c_var: {shape: [512], dtype: f32, from: layer2.3.bn3.running_var}
  l2_3c_gamma: {shape: [512], dtype: f32, from: layer2.3.bn3.weight}
  l2_3c_beta: {shape: [512], dtype: f32, from: layer2.3.bn3.bias}

  l3_0s_w: {shape: [1024, 512, 1, 1], from: layer3.0.downsample.0.weight}
  l3_0s_mean: {shape: [1024], dtype: f32, from: layer3.0.downsample.1.running_mean}
  l3_0s_var: {shape: [1024], dtype: f32, from: layer3.0.downsample.1.running_var}
  l3_0s_gamma: {shape: [1024], dtype: f32, from: layer3.0.downsample.1.weight}
  l3_0s_beta: {shape: [1024], dtype: f32, from: layer3.0.downsample.1.bias}
  l3_0a_w: {shape: [256, 512, 1, 1], from: layer3.0.conv1.weight}
  l3_0a_mean: {shape: [256], dtype: f32, from: layer3.0.bn1.running_mean}
  l3_0a_var: {shape: [256], dtype: f32, from: layer3.0.bn1.running_var}
  l3_0a_gamma: {shape: [256], dtype: f32, from: layer3.0.bn1.weight}
  l3_0a_beta: {shape: [256], dtype: f32, from: layer3.0.bn1.bias}
  l3_0b_w: {shape: [256, 256, 3, 3], from: layer3.0.conv2.weight}
  l3_0b_mean: {shape: [256], dtype: f32, from: layer3.0.bn2.running_mean}
  l3_0b_var: {shape: [256], dtype: f32, from: layer3.0.bn2.running_var}
  l3_0b_gamma: {shape: [256], dtype: f32, from: layer3.0.bn2.weight}
  l3_0b_beta: {shape: [256], dtype: f32, from: layer3.0.bn2.bias}
  l3_0c_w: {shape: [1024, 256, 1, 1], from: layer3.0.conv3.weight}
  l3_0c_mean: {shape: [1024], dtype: f32, from: layer3.0.bn3.running_mean}
  l3_0c_var: {shape: [1024], dtype: f32, from: layer3.0.bn3.running_var}
  l3_0c_gamma: {shape: [1024], dtype: f32, from: layer3.0.bn3.weight}
  l3_0c_beta: {shape: [1024], dtype: f32, from: layer3.0.bn3.bias}
  l3_1a_w: {shape: [256, 1024, 1, 1], from: layer3.1.conv1.weight}
  l3_1a_mean: {shape: [256], dtype: f32, from: layer3.1.bn1.running_mean}
  l3_1a_var: {shape: [256], dtype: f32, from: layer3.1.bn1.running_var}
  l3_1a_gamma: {shape: [256], dtype: f32, from: layer3.1.bn1.weight}
  l3_1a_beta: {shape: [256], dtype: f32, from: layer3.1.bn1.bias}
  l3_1b_w: {shape: [256, 256, 3, 3], from: layer3.1.conv2.weight}
  l3_1b_mean: {shape: [256], dtype: f32, from: layer3.1.bn2.running_mean}
  l3_1b_var: {shape: [256], dtype: f32, from: layer3.1.bn2.running_var}
  l3_1b_gamma: {shape: [256], dtype: f32, from: layer3.1.bn2.weight}
  l3_1b_beta: {shape: [256], dtype: f32, from: layer3.1.bn2.bias}
  l3_1c_w: {shape: [1024, 256, 1, 1], from: layer3.1.conv3.weight}
  l3_1c_mean: {shape: [1024], dtype: f32, from: layer3.1.bn3.running_mean}
  l3_1c_var: {shape: [1024], dtype: f32, from: layer3.1.bn3.running_var}
  l3_1c_gamma: {shape: [1024], dtype: f32, from: layer3.1.bn3.weight}
  l3_1c_beta: {shape: [1024], dtype: f32, from: layer3.1.bn3.bias}
  l3_2a_w: {shape: [256, 1024, 1, 1], from: layer3.2.conv1.weight}
  l3_2a_mean: {shape: [256], dtype: f32, from: layer3.2.bn1.running_mean}
  l3_2a_var: {shape: [256], dtype: f32, from: layer3.2.bn1.running_var}
  l3_2a_gamma: {shape: [256], dtype: f32, from: layer3.2.bn1.weight}
  l3_2a_beta: {shape: [256], dtype: f32, from: layer3.2.bn1.bias}
  l3_2b_w: {shape: [256, 256, 3, 3], from: layer3.2.conv2.weight}
  l3_2b_mean: {shape: [256], dtype: f32, from: layer3.2.bn2.running_mean}
  l3_2b_var: {shape: [256], dtype: f32, from: layer3.2.bn2.running_var}
  l3_2b_gamma: {shape: [256], dtype: f32, from: layer3.2.bn2.weight}
  l3_2b_beta: {shape: [256], dtype: f32, from: layer3.2.bn2.bias}
  l3_2c_w: {shape: [1024, 256, 1, 1], from: layer3.2.conv3.weight}
  l3_2c_mean: {shape: [1024], dtype: f32, from: layer3.2.bn3.running_mean}
  l3_2c_var: {shape: [1024], dtype: f32, from: layer3.2.bn3.running_var}
  l3_2c_gamma: {shape: [1024], dtype: f32, from: layer3.2.bn3.weight}
  l3_2c_beta: {shape: [1024], dtype: f32, from: layer3.2.bn3.bias}
  l3_3a_w: {shape: [256, 1024, 1, 1], from: layer3.3.conv1.weight}
  l3_3a_mean: {shape: [256], dtype: f32, from: layer3.3.bn1.running_mean}
  l3_3a_var: {shape: [256], dtype: f32, from: layer3.3.bn1.running_var}
  l3_3a_gamma: {shape: [256], dtype: f32, from: layer3.3.bn1.weight}
  l3_3a_beta: {shape: [256], dtype: f32, from: layer3.3.bn1.bias}
  l3_3b_w: {shape: [256, 256, 3, 3], from: layer3.3.conv2.weight}
  l3_3b_mean: {shape: [256], dtype: f32, from: layer3.3.bn2.running_mean}
  l3_3b_var: {shape: [256], dtype: f32, from: layer3.3.bn2.running_var}
  l3_3b_gamma: {shape: [256], dtype: f32, from: layer3.3.bn2.weight}
  l3_3b_beta: {shape: [256], dtype: f32, from: layer3.3.bn2.bias}
  l3_3c_w: {shape: [1024, 256, 1, 1], from: layer3.3.conv3.weight}
  l3_3c_mean: {shape: [1024], dtype: f32, from: layer3.3.bn3.running_mean}
  l3_3c_var: {shape: [1024], dtype: f32, from: layer3.3.bn3.running_var}
  l3_3c_gamma: {shape: [1024], dtype: f32, from: layer3.3.bn3.weight}
  l3_3c_beta: {shape: [1024], dtype: f32, from: layer3.3.bn3.bias}
  l3_4a_w: {shape: [256, 1024, 1, 1], from: layer3.4.conv1.weight}
  l3_4a_mean: {shape: [256], dtype: f32, from: layer3.4.bn1.running_mean}
  l3_4a_var: {shape: [256], dtype: f32, from: layer3.4.bn1.running_var}
  l3_4a_gamma: {shape: [256], dtype: f32, from: layer3.4.bn1.weight}
  l3_4a_beta: {shape: [256], dtype: f32, from: layer3.4.bn1.bias}
  l3_4b_w: {shape: [256, 256, 3, 3], from: layer3.4.conv2.weight}
  l3_4b_mean: {shape: [256], dtype: f32, from: layer3.4.bn2.running_mean}
  l3_4b_var: {shape: [256], dtype: f32, from: layer3.4.bn2.running_var}
  l3_4b_gamma: {shape: [256], dtype: f32, from: layer3.4.bn2.weight}
  l3_4b_beta: {shape: [256], dtype: f32, from: layer3.4.bn2.bias}
  l3_4c_w: {shape: [1024, 256, 1, 1], from: layer3.4.conv3.weight}
  l3_4c_mean: {shape: [1024], dtype: f32, from: layer3.4.bn3.running_mean}
  l3_4c_var: {shape: [1024], dtype: f32, from: layer3.4.bn3.running_var}
  l3_4c_gamma: {shape: [1024], dtype: f32, from: layer3.4.bn3.weight}
  l3_4c_beta: {shape: [1024], dtype: f32, from: layer3.4.bn3.bias}
  l3_5a_w: {shape: [256, 1024, 1, 1], from: layer3.5.conv1.weight}
  l3_5a_mean: {shape: [256], dtype: f32, from: layer3.5.bn1.running_mean}
  l3_5a_var: {shape: [256], dtype: f32, from: layer3.5.bn1.running_var}
  l3_5a_gamma: {shape: [256], dtype: f32, from: layer3.5.bn1.weight}
  l3_5a_beta: {shape: [256], dtype: f32, from: layer3.5.bn1.bias}
  l3_5b_w: {shape: [256, 256, 3, 3], from: layer3.5.conv2.weight}
  l3_5b_mean: {shape: [256], dtype: f32, from: layer3.5.bn2.running_mean}
  l3_5b_var: {shape: [256], dtype: f32, from: layer3.5.bn2.running_var}
  l3_5b_gamma: {shape: [256], dtype: f32, from: layer3.5.bn2.weight}
  l3_5b_beta: {shape: [256], dtype: f32, from: layer3.5.bn2.bias}
  l3_5c_w: {shape: [1024, 256, 1, 1], from: layer3.5.conv3.weight}
  l3_5c_mean: {shape: [1024], dtype: f32, from: layer3.5.bn3.running_mean}
  l3_5c_var: {shape: [1024], dtype: f32, from: layer3.5.bn3.running_var}
  l3_5c_gamma: {shape: [1024], dtype: f32, from: layer3.5.bn3.weight}
  l3_5c_beta: {shape: [1024], dtype: f32, from: layer3.5.bn3.bias}

  l4_0s_w: {shape: [2048, 1024, 1, 1], from: layer4.0.downsample.0.weight}
  l4_0s_mean: {shape: [2048], dtype: f32, from: layer4.0.downsample.1.running_mean}
  l4_0s_var: {shape: [2048], dtype: f32, from: layer4.0.downsample.1.running_var}
  l4_0s_gamma: {shape: [2048], dtype: f32, from: layer4.0.downsample.1.weight}
  l4_0s_beta: {shape: [2048], dtype: f32, from: layer4.0.downsample.1.bias}
  l4_0a_w: {shape: [512, 1024, 1, 1], from: layer4.0.conv1.weight}
  l4_0a_mean: {shape: [512], dtype: f32, from: layer4.0.bn1.running_mean}
  l4_0a_var: {shape: [512], dtype: f32, from: layer4.0.bn1.running_var}
  l4_0a_gamma: {shape: [512], dtype: f32, from: layer4.0.bn1.weight}
  l4_0a_beta: {shape: [512], dtype: f32, from: layer4.0.bn1.bias}
  l4_0b_w: {shape: [512, 512, 3, 3], from: layer4.0.conv2.weight}
  l4_0b_mean: {shape: [512], dtype: f32, from: layer4.0.bn2.running_mean}
  l4_0b_var: {shape: [512], dtype: f32, from: layer4.0.bn2.running_var}
  l4_0b_gamma: {shape: [512], dtype: f32, from: layer4.0.bn2.weight}
  l4_0b_beta: {shape: [512], dtype: f32, from: layer4.0.bn2.bias}
  l4_0c_w: {shape: [2048, 512, 1, 1], from: layer4.0.conv3.weight}
  l4_0c_mean: {shape: [2048], dtype: f32, from: layer4.0.bn3.running_mean}
  l4_0c_var: {shape: [2048], dtype: f32, from: layer4.0.bn3.running_var}
  l4_0c_gamma: {shape: [2048], dtype: f32, from: layer4.0.bn3.weight}
  l4_0c_beta: {shape: [2048], dtype: f32, from: layer4.0.bn3.bias}
  l4_1a_w: {shape: [512, 2048, 1, 1], from: layer4.1.conv1.weight}
  l4_1a_mean: {shape: [512], dtype: f32, from: layer4.1.bn1.running_mean}
  l4_1a_var: {shape: [512], dtype: f32, from: layer4.1.bn1.running_var}
  l4_1a_gamma: {shape: [512], dtype: f32, from: layer4.1.bn1.weight}
  l4_1a_beta: {shape: [512], dtype: f32, from: layer4.1.bn1.bias}
  l4_1b_w: {shape: [512, 512, 3, 3], from: layer4.1.conv2.weight}
  l4_1b_mean: {shape: [512], dtype: f32, from: layer4.1.bn2.running_mean}
  l4_1b_var: {shape: [512], dtype: f32, from: layer4.1.bn2.running_var}
  l4_1b_gamma: {shape: [512], dtype: f32, from: layer4.1.bn2.weight}
  l4_1b_beta: {shape: [512], dtype: f32, from: layer4.1.bn2.bias}
  l4_1c_w: {shape: [2048, 512, 1, 1], from: layer4.1.conv3.weight}
  l4_1c_mean: {shape: [2048], dtype: f32, from: layer4.1.bn3.running_mean}
  l4_1c_var: {shape: [2048], dtype: f32, from: layer4.1.bn3.running_var}
  l4_1c_gamma: {shape: [2048], dtype: f32, from: layer4.1.bn3.weight}
  l4_1c_beta: {shape: [2048], dtype: f32, from: layer4.1.bn3.bias}
  l4_2a_w: {shape: [512, 2048, 1, 1], from: layer4.2.conv1.weight}
  l4_2a_mean: {shape: [512], dtype: f32, from: layer4.2.bn1.running_mean}
  l4_2a_var: {shape: [512], dtype: f32, from: layer4.2.bn1.running_var}
  l4_2a_gamma: {shape: [512], dtype: f32, from: layer4.2.bn1.weight}
  l4_2a_beta: {shape: [512], dtype: f32, from: layer4.2.bn1.bias}
  l4_2b_w: {shape: [512, 512, 3, 3], from: layer4.2.conv2.weight}
  l4_2b_mean: {shape: [512], dtype: f32, from: layer4.2.bn2.running_mean}
  l4_2b_var: {shape: [512], dtype: f32, from: layer4.2.bn2.running_var}
  l4_2b_gamma: {shape: [512], dtype: f32, from: layer4.2.bn2.weight}
  l4_2b_beta: {shape: [512], dtype: f32, from: layer4.2.bn2.bias}
  l4_2c_w: {shape: [2048, 512, 1, 1], from: layer4.2.conv3.weight}
  l4_2c_mean: {shape: [2048], dtype: f32, from: layer4.2.bn3.running_mean}
  l4_2c_var: {shape: [2048], dtype: f32, from: layer4.2.bn3.running_var}
  l4_2c_gamma: {shape: [2048], dtype: f32, from: layer4.2.bn3.weight}
  l4_2c_beta: {shape: [2048], dtype: f32, from: layer4.2.bn3.bias}

  fc_w: {shape: [1000, 2048], from: fc.weight}
  fc_b: {shape: [1000], dtype: f32, from: fc.bias}
ops:
  stem: relu(batch_norm(conv2d(x, stem_w, stride=2, padding=3), stem_mean, stem_var, stem_gamma, stem_beta))
  pool: max_pool2d(stem, 3, stride=2, padding=1)

  l1_0s: batch_norm(conv2d(pool, l1_0s_w), l1_0s_mean, l1_0s_var, l1_0s_gamma, l1_0s_beta)
  l1_0a: relu(batch_norm(conv2d(pool, l1_0a_w), l1_0a_mean, l1_0a_var, l1_0a_gamma, l1_0a_beta))
  l1_0b: relu(batch_norm(conv2d(l1_0a, l1_0b_w, padding=1), l1_0b_mean, l1_0b_var, l1_0b_gamma, l1_0b_beta))
  l1_0c: relu(batch_norm(conv2d(l1_0b, l1_0c_w), l1_0c_mean, l1_0c_var, l1_0c_gamma, l1_0c_beta) + l1_0s)
  l1_1a: relu(batch_norm(conv2d(l1_0c, l1_1a_w), l1_1a_mean, l1_1a_var, l1_1a_gamma, l1_1a_beta))
  l1_1b: relu(batch_norm(conv2d(l1_1a, l1_1b_w, padding=1), l1_1b_mean, l1_1b_var, l1_1b_gamma, l1_1b_beta))
  l1_1c: relu(batch_norm(conv2d(l1_1b, l1_1c_w), l1_1c_mean, l1_1c_var, l1_1c_gamma, l1_1c_beta) + l1_0c)
  l1_2a: relu(batch_norm(conv2d(l1_1c, l1_2a_w), l1_2a_mean, l1_2a_var, l1_2a_gamma, l1_2a_beta))
  l1_2b: relu(batch_norm(conv2d(l1_2a, l1_2b_w, padding=1), l1_2b_mean, l1_2b_var, l1_2b_gamma, l1_2b_beta))
  l1_2c: relu(batch_norm(conv2d(l1_2b, l1_2c_w), l1_2c_mean, l1_2c_var, l1_2c_gamma, l1_2c_beta) + l1_1c)

  l2_0s: batch_norm(conv2d(l1_2c, l2_0s_w, stride=2), l2_0s_mean, l2_0s_var, l2_0s_gamma, l2_0s_beta)
  l2_0a: relu(batch_norm(conv2d(l1_2c, l2_0a_w), l2_0a_mean, l2_0a_var, l2_0a_gamma, l2_0a_beta))
  l2_0b: relu(batch_norm(conv2d(l2_0a, l2_0b_w, stride=2, padding=1), l2_0b_mean, l2_0b_var, l2_0b_gamma, l2_0b_beta))
  l2_0c: relu(batch_norm(conv2d(l2_0b, l2_0c_w), l2_0c_mean, l2_0c_var, l2_0c_gamma, l2_0c_beta) + l2_0s)
  l2_1a: relu(batch_norm(conv2d(l2_0c, l2_1a_w), l2_1a_mean, l2_1a_var, l2_1a_gamma, l2_1a_beta))
  l2_1b: relu(batch_norm(conv2d(l2_1a, l2_1b_w, padding=1), l2_1b_mean, l2_1b_var, l2_1b_gamma, l2_1b_beta))
  l2_1c: relu(batch_norm(conv2d(l2_1b, l2_1c_w), l2_1c_mean, l2_1c_var, l2_1c_gamma, l2_1c_beta) + l2_0c)
  l2_2a: relu(batch_norm(conv2d(l2_1c, l2_2a_w), l2_2a_mean, l2_2a_var, l2_2a_gamma, l2_2a_beta))
  l2_2b: relu(batch_norm(conv2d(l2_2a, l2_2b_w, padding=1), l2_2b_mean, l2_2b_var, l2_2b_gamma, l2_2b_beta))
  l2_2c: relu(batch_norm(conv2d(l2_2b, l2_2c_w), l2_2c_mean, l2_2c_var, l2_2c_gamma, l2_2c_beta) + l2_1c)
  l2_3a: relu(batch_norm(conv2d(l2_2c, l2_3a_w), l2_3a_mean, l2_3a_var, l2_3a_gamma, l2_3a_beta))
  l2_3b: relu(batch_norm(conv2d(l2_3a, l2_3b_w, padding=1), l2_3b_mean, l2_3b_var, l2_3b_gamma, l2_3b_beta))
  l2_3c: relu(batch_norm(conv2d(l2_3b, l2_3c_w), l2_3c_mean, l2_3c_var, l2_3c_gamma, l2_3c_beta) + l2_2c)

  l3_0s: batch_norm(conv2d(l2_3c, l3_0s_w, stride=2), l3_0s_mean, l3_0s_var, l3_0s_gamma, l3_0s_beta)
  l3_0a: relu(batch_norm(conv2d(l2_3c, l3_0a_w), l3_0a_mean, l3_0a_var, l3_0a_gamma, l3_0a_beta))
  l3_0b: relu(batch_norm(conv2d(l3_0a, l3_0b_w, stride=2, padding=1), l3_0b_mean, l3_0b_var, l3_0b_gamma, l3_0b_beta))
  l3_0c: relu(batch_norm(conv2d(l3_0b, l3_0c_w), l3_0c_mean, l3_0c_var, l3_0c_gamma, l3_0c_beta) + l3_0s)
  l3_1a: relu(batch_norm(conv2d(l3_0c, l3_1a_w), l3_1a_mean, l3_1a_var, l3_1a_gamma, l3_1a_beta))
  l3_1b: relu(batch_norm(conv2d(l3_1a, l3_1b_w, padding=1), l3_1b_mean, l3_1b_var, l3_1b_gamma, l3_1b_beta))
  l3_1c: relu(batch_norm(conv2d(l3_1b, l3_1c_w), l3_1c_mean, l3_1c_var, l3_1c_gamma, l3_1c_beta) + l3_0c)
  l3_2a: relu(batch_norm(conv2d(l3_1c, l3_2a_w), l3_2a_mean, l3_2a_var, l3_2a_gamma, l3_2a_beta))
  l3_2b: relu(batch_norm(conv2d(l3_2a, l3_2b_w, padding=1), l3_2b_mean, l3_2b_var, l3_2b_gamma, l3_2b_beta))
  l3_2c: relu(batch_norm(conv2d(l3_2b, l3_2c_w), l3_2c_mean, l3_2c_var, l3_2c_gamma, l3_2c_beta) + l3_1c)
  l3_3a: relu(batch_norm(conv2d(l3_2c, l3_3a_w), l3_3a_mean, l3_3a_var, l3_3a_gamma, l3_3a_beta))
  l3_3b: relu(batch_norm(conv2d(l3_3a, l3_3b_w, padding=1), l3_3b_mean, l3_3b_var, l3_3b_gamma, l3_3b_beta))
  l3_3c: relu(batch_norm(conv2d(l3_3b, l3_3c_w), l3_3c_mean, l3_3c_var, l3_3c_gamma, l3_3c_beta) + l3_2c)
  l3_4a: relu(batch_norm(conv2d(l3_3c, l3_4a_w), l3_4a_mean, l3_4a_var, l3_4a_gamma, l3_4a_beta))
  l3_4b: relu(batch_norm(conv2d(l3_4a, l3_4b_w, padding=1), l3_4b_mean, l3_4b_var, l3_4b_gamma, l3_4b_beta))
  l3_4c: relu(batch_norm(conv2d(l3_4b, l3_4c_w), l3_4c_mean, l3_4c_var, l3_4c_gamma, l3_4c_beta) + l3_3c)
  l3_5a: relu(batch_norm(conv2d(l3_4c, l3_5a_w), l3_5a_mean, l3_5a_var, l3_5a_gamma, l3_5a_beta))
  l3_5b: relu(batch_norm(conv2d(l3_5a, l3_5b_w, padding=1), l3_5b_mean, l3_5b_var, l3_5b_gamma, l3_5b_beta))
  l3_5c: relu(batch_norm(conv2d(l3_5b, l3_5c_w), l3_5c_mean, l3_5c_var, l3_5c_gamma, l3_5c_beta) + l3_4c)

  l4_0s: batch_norm(conv2d(l3_5c, l4_0s_w, stride=2), l4_0s_mean, l4_0s_var, l4_0s_gamma, l4_0s_beta)
  l4_0a: relu(batch_norm(conv2d(l3_5c, l4_0a_w), l4_0a_mean, l4_0a_var, l4_0a_gamma, l4_0a_beta))
  l4_0b: relu(batch_norm(conv2d(l4_0a, l4_0b_w, stride=2, padding=1), l4_0b_mean, l4_0b_var, l4_0b_gamma, l4_0b_beta))
  l4_0c: relu(batch_norm(conv2d(l4_0b, l4_0c_w), l4_0c_mean, l4_0c_var, l4_0c_gamma, l4_0c_beta) + l4_0s)
  l4_1a: relu(batch_norm(conv2d(l4_0c, l4_1a_w), l4_1a_mean, l4_1a_var, l4_1a_gamma, l4_1a_beta))
  l4_1b: relu(batch_norm(conv2d(l4_1a, l4_1b_w, padding=1), l4_1b_mean, l4_1b_var, l4_1b_gamma, l4_1b_beta))
  l4_1c: relu(batch_norm(conv2d(l4_1b, l4_1c_w), l4_1c_mean, l4_1c_var, l4_1c_gamma, l4_1c_beta) + l4_0c)
  l4_2a: relu(batch_norm(conv2d(l4_1c, l4_2a_w), l4_2a_mean, l4_2a_var, l4_2a_gamma, l4_2a_beta))
  l4_2b: relu(batch_norm(conv2d(l4_2a, l4_2b_w, padding=1), l4_2b_mean, l4_2b_var, l4_2b_gamma, l4_2b_beta))
  l4_2c: relu(batch_norm(conv2d(l4_2b, l4_2c_w), l4_2c_mean, l4_2c_var, l4_2c_gamma, l4_2c_beta) + l4_1c)

  features: mean(l4_2c, axis=[1, 2])
  logits: cast(linear(features, fc_w) + fc_b, f32)
outputs: [logits]
