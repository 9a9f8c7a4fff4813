"""The paper's task: sarcastic comments on posts, with its detector, data and judge."""
