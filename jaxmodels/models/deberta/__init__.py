"""DeBERTa (He et al., 2020) in its second form, which is also that of DeBERTaV3."""
