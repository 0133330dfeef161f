"""`psserver.keras.fit`: one call of `model.fit`, shared among the copies of a script."""
