// NVRTC has printf built in.
