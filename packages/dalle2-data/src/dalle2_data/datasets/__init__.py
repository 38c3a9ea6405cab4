"""The torch data sets that scripts written for dalle2-pytorch use."""
