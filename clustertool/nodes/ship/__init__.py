"""Choose, freeze and copy the code and data that nodes need."""
