"""What the steps leave behind on the model and the callbacks, and making that whole."""
