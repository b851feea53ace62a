"""Dead letters: what one holds, the file for brokers that store nothing, listing and replaying."""
