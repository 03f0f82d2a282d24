"""Arms, outcomes and contexts, with their labels. Nothing here knows PyTensor."""
