"""Hands running applications from Kafka Streams to Millbeck and back. ../README.md has the method."""
