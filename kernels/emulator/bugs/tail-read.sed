# RMSNorm loads weights past the last column. It never uses them, so only a guard page can tell.
s/weights\[i\] = column < p.width ? p.weight\[column\] : 0.0f;/weights[i] = ((const volatile float*)p.weight)[column];/
