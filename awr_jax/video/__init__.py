"""Video decoding, encoding and stream copying with PyAV."""
