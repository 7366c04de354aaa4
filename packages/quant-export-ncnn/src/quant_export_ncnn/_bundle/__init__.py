"""`bundle`: the model with the code that runs it in C++, Java and Python. `files` has that code."""
