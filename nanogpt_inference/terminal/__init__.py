"""What the commands read and print. Only this part knows of flags."""
