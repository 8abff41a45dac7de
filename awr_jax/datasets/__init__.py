"""Discovery of image pairs and clean photos in directory trees and list files."""
