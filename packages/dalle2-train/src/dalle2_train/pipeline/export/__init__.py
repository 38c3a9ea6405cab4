"""`dalle2-train export`: an inference-only folder from one run or several, finished or not."""
