import gc


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that torch and transformers have imported, and a run makes several
