from knowsteer_server.cli import main

if __name__ == "__main__":  # vLLM's worker processes import this module again.
    main()
