"""TreeHeap: the decode microscope and the read kernel."""
