"""What any other folder may use: errors and notices, devices, CUDA graphs, and safe writes."""
