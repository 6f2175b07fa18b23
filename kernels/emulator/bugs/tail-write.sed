# The elementwise kernel takes one column too many.
s/column >= p.width) return; \/\/ the last block is ragged/column > p.width) return;/
