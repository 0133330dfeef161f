"""What a user asks for: flags and their defaults, the spec, the environment and the token."""
