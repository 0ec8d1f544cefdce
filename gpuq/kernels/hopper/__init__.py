"""The warp-specialized convolution for sm90, in Gluon. Triton's interpreter cannot run it."""
