"""What goes beyond the DFlash and DDTree papers. None of it changes the text."""
