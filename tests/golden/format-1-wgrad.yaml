name: wgrad
dtype: bf16
inputs:
  x: [32, 28, 28, 512]
  dy: [32, 28, 28, 128]
ops: {dw: 'conv2d_wgrad(x, dy, stride=1, padding=0, dilation=1, groups=1, size=1)'}
