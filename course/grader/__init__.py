"""The grader, which students and instructors share. It holds no solution."""
