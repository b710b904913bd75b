""".pt2 and TorchScript files, loaded and run. They are programs, so the user must have said --trust."""
