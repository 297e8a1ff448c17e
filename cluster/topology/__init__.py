"""Pure data: task names, jobs and configs, and the definitions that TensorFlow reads."""
