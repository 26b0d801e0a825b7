import os
import signal

# Ranks that meet through a store would otherwise listen on every interface.
os.environ["RANKWISE_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"

# A script's background job ignores Ctrl-C, and the ranks would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
