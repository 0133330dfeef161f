"""A whole job under spark-submit, in client or cluster mode: spark-submit spark_job.py [job flags]"""

import sys

from pyspark.sql import SparkSession

import psserver.spark

summary = psserver.spark.run(sys.argv[1:], SparkSession.builder.getOrCreate())
print("accuracy", summary["test_accuracy"])
