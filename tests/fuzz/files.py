NAMES = []


def targets(folder):
    return {}
