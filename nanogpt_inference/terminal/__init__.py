"""What the commands read and print: prompt files, output, progress, and how a command ends.

Only this part knows of flags. Start reading at session.py.
"""
