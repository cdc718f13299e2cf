"""What is known about each chip, and code generation through LLVM. Internal."""
