# What a file that leaves out every optional key means.
model: ibm-granite/granite-3.1-1b-a400m-instruct
