def activation_bytes(*a):
    return 0


def communicated_bytes(*a):
    return 0
