from crossfeed.cluster.cli import main

main()
