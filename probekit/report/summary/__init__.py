"""What a run did and found, in sentences made from its resolved settings and its findings."""
