"""Routing: from stored events to turns and deliveries."""
