"""Named axes, meshes, and how parameters are padded and placed to fit them."""
