"""Trains on a DataFrame, whose rows stay on the executors: spark-submit spark_dataframe.py"""

import keras
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits

import psserver.spark


def build() -> keras.Model:
    stack = [keras.Input((64,)), keras.layers.Rescaling(1 / 16), keras.layers.Dense(128, "relu")]
    model = keras.Sequential([*stack, keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


x, y = load_digits(return_X_y=True)
spark = SparkSession.builder.getOrCreate()
frame = spark.createDataFrame(list(zip(x[300:].tolist(), y[300:].tolist(), strict=True)), ["features", "label"])

model = psserver.spark.fit(frame, build, workers=2, epochs=20, batch_size=32)
print("accuracy", model.evaluate(x[:300], y[:300], verbose=0)[1])
