# One replica on a volume, with generated tokens, keys and certificate.
{}
