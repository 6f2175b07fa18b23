# Attention reads keys whose copy may still be in flight.
s/wait_copies<1>();/wait_copies<2>();/
