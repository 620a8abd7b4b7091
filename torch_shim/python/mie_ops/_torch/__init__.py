"""What connects the operators to PyTorch: loading, registration, autograd, autocast and the compiler."""
