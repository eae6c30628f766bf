"""The read kernel: can a read walk to a node of the tree, instead of asking the root for it?"""
