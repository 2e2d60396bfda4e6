from tartlet_sdk import Array


async def main(x: Array, factor: float = 1):
    return Array([factor * number for number in x])
