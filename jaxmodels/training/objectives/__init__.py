"""What training minimizes. `base.Objective` is the contract, and each objective is one file.

To add one, subclass `Objective` and list it in `selection.OBJECTIVES`.
"""
