"""One reader per input format. Each yields chunks of unparsed or natively typed columns."""
