"""Reading the stream: the sensors in a forward pass, and the scores and names made of them."""
