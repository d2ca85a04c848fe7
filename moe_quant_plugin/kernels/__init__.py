"""What to launch: cards, tiles, the cost model and the parameter structs. Nothing here touches a GPU."""
