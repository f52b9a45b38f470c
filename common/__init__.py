"""What any other folder may use: errors and notices, devices, and safe writes."""
