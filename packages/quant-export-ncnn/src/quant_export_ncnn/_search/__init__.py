"""Better integers and scales than one pass gives, and the layers to leave float."""
