# Open watches would make every restart take the whole grace period.
spec:
  terminationGracePeriodSeconds: 1
