"""What the operating system gives: files, the cache folder, memory limits and forks."""
