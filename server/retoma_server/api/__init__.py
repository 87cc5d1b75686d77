"""The server's methods, whatever carries them: protobuf in, protobuf or a `RetomaError` out."""
