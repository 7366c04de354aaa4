"""From a float ncnn graph to an int8 one."""
