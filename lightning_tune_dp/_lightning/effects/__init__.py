"""What the user's code changes in its own objects: seeing it, undoing it, and merging it across the ranks.

A `Watch` walks the objects, and leaves the large ones asleep behind tripwires until a step touches them. A `Record`
saves what is awake, and so can tell what has changed since and put it back.
"""
